"""What the LSTM and the GRU are made of."""
