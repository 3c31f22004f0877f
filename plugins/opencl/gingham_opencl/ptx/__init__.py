"""What NVIDIA's driver reaches only through inline PTX: tensor cores, copies and shuffles."""
