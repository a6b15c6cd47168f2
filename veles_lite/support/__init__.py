"""Helpers that every floor shares. They know nothing of units or nets."""
