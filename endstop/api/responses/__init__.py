"""OpenAI's Responses dialect: POST /v1/responses, and the routes for the responses that it stores."""
