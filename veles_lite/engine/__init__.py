"""What units do behind their public methods."""
