"""What the layers share that only move values about: each describes a move, whose reverse is its gradient."""
