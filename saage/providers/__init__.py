"""Model providers: one module per wire protocol."""
