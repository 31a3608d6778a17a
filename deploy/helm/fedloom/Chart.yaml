apiVersion: v2
name: fedloom
description: The coordinator or one site of a Fedloom federation
type: application
version: 0.1.0
kubeVersion: ">=1.27.0-0"
