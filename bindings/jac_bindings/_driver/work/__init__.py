"""What runs beside a connection: models, tools, file jobs and trace files."""
