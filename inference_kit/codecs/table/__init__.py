"""Tables: CSV and TSV requests, and CSV responses. The signature determines each cell's type."""
