"""`surestep train-vae`. Here a clip is [samples, channels, frames, height, width], from −1 to 1."""
