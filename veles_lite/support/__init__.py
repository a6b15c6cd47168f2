"""Small helpers that the other packages share. They depend on nothing in veles_lite but its errors."""
