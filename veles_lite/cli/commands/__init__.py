"""The sub-commands. Each module here is one, and is found by being here."""
