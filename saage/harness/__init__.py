"""The agent's tool loop, its tools and their guard rails."""
