"""JSON Schema: prepared once into a plan, and then followed byte by byte."""
