"""The job in NVIDIA FLARE's simulator: its FedAvg recipe and its patch for the Trainer."""
