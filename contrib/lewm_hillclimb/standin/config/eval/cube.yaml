seed: 42
