"""The one training loop, and the devices that it runs on."""
