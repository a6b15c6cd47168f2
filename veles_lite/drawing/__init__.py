"""Drawings of a workflow's graph: as DOT for Graphviz, and as a compact SVG that needs no other program."""
