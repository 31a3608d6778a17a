# Add to site.yaml to train on a GPU. site.toml must not say device = "cpu".
services:
  site:
    image: fedloom:cuda
    build:
      args:
        DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: ["${FEDLOOM_GPU:-0}"]
              capabilities: [gpu]
