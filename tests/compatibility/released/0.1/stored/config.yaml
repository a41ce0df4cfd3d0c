version: 1
load-format: dummy
platform: cpu
dtype: float32
max_model_len: 128
kv-cache-memory-bytes: 4MiB
no-enable-prefix-caching: true
allowed-media-domains: [images.example.com, example.org]
speculative-config:
  method: ngram
  num_speculative_tokens: 2
served-model-name: tiny
port: 8123
enable-sleep-mode: yes
