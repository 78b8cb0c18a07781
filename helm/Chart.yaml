apiVersion: v2
name: baton
description: Conditional prefill/decode serving for language models
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.28.0-0"  # for the label that gives a StatefulSet's pod its index
