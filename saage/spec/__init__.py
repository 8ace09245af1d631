"""What a flow is: its types, and how it is loaded and checked."""
