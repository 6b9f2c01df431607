"""Files: tables in, outputs and models out, and what older releases stored."""
