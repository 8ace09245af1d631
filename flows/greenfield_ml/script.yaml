# The replies are scripted. The training and the digits are real.
set: {target_accuracy: 0.87, train_epochs: 3, candidates: 1, repeats: 1}

replies:
  write:
    - calls:
        write_file:
          path: model.py
          content: |
            import numpy as np

            HIDDEN, BATCH, RATE = 64, 32, 0.02


            class Model:
                def __init__(self, seed, epochs, device):
                    self.random = np.random.default_rng(seed)
                    self.inner = self.random.normal(0, 0.05, (784, HIDDEN)).astype("float32")
                    self.outer = self.random.normal(0, 0.1, (HIDDEN, 10)).astype("float32")

                def forward(self, images):
                    pixels = images.reshape(-1, 784).astype("float32") / 255
                    hidden = np.maximum(pixels @ self.inner, 0)
                    return pixels, hidden, hidden @ self.outer

                def train_epoch(self, images, labels):
                    order = self.random.permutation(len(labels))
                    for batch in np.array_split(order, len(order) // BATCH):
                        pixels, hidden, logits = self.forward(images[batch])
                        error = np.exp(logits - logits.max(1, keepdims=True))
                        error /= error.sum(1, keepdims=True)
                        error[np.arange(len(batch)), labels[batch]] -= 1
                        error *= RATE / len(batch)
                        self.inner -= pixels.T @ (error @ self.outer.T * (hidden > 0))
                        self.outer -= hidden.T @ error

                def predict(self, images):
                    return self.forward(images)[2].argmax(1)
    - Wrote a network with one hidden layer, trained by plain gradient descent.
  improve:
    - calls: [{edit_file: {path: model.py, old: "64, 32, 0.02", new: "4, 32, 0.02"}}]
    - Cut the hidden layer to 4 units.
    - calls: [{edit_file: {path: model.py, old: "64, 32, 0.02", new: "64, 32, 0.25"}}]
    - Raised the learning rate to 0.25.

expect:
  outputs: {reached_target: true}
  files:
    model.py: '64, 32, 0\.25'
    report.md: '(?s)Test accuracy: \*\*0\.[89].*was reached.*4 units.*worse.*learning rate.*kept'
