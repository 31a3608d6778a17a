# Add to site.yaml to train on a GPU. site.toml must also say device = "cuda".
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
