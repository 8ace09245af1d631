"""Gates, questions and launches in Slack and Feishu."""
