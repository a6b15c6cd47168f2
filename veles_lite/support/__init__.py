"""Small helpers that all other packages share. They import none of those."""
