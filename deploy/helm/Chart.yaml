apiVersion: v2
name: regatta
description: A rollout server for reinforcement learning on language models
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.25.0-0"
