"""One U-Net, its config, and one file per checkpoint format."""
