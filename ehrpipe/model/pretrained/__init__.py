"""Pretraining: learning from every step of the records when each code will next occur."""
