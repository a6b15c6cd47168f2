"""Small parts that several families of layers share."""
