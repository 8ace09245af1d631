import logging

logging.warn("The order is late")
