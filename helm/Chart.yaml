apiVersion: v2
name: baton
description: Conditional prefill/decode serving for language models
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
