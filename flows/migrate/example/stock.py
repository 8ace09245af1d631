import logging

logging.warn("Low stock")
