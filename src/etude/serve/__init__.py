"""The routes of OpenAI's and Anthropic's APIs, for capture and for serving. Private: import from `etude`."""
