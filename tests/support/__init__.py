"""Helpers, source patches and the fake device that the tests share."""
