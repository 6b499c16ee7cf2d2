apiVersion: v2
name: smg
description: A gateway between LLM clients and inference engines
version: 0.1.0
appVersion: 0.1.0
