"""What a folder holds: data files by split and site, or images and their labels."""
