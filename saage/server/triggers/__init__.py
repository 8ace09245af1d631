"""TriggerRunner work: events come from a schedule, a webhook or GitHub, and each starts one run."""
