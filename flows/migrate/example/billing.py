import logging

logging.warn("The card was declined")
logging.warn("Giving up")
