"""Alembic's entry point. `tenure.store.migrate` runs it, inside a transaction of its own."""

from alembic import context

context.configure(
    connection=context.config.attributes["connection"], version_table="tenure_version"
)
context.run_migrations()
