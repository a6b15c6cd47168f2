"""The operations between raw samples and the net, and how a chain of them is planned."""
