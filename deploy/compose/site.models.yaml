# Add to site.yaml to load models from folders under /models, and never from the hub.
services:
  site:
    environment:
      HF_HUB_OFFLINE: "1"
    volumes:
      - type: bind
        source: ${FEDLOOM_MODELS:?the absolute path of the folder of models}
        target: /models
        read_only: true
        bind: { create_host_path: false }
