"""The dialect of the embedding, classification, scoring and reranking routes."""
