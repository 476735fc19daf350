"""Checks that stages are pure, and finds out what their backwards do."""
