"""`surestep serve`: one model behind OpenAI's images and videos APIs."""
