"""The local stack: Postgres and the services as background processes, under one supervisor."""
