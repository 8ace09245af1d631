"""`saage serve`: a JSON API and pages over saage.api and the ledgers. Needs the `server` extra."""
