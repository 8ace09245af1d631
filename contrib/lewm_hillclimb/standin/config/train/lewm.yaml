lr: 5e-5
luck: 0
