"""XGBoost and the classical heads: the models, and the maths on arrays.

Labs compute the sums in `client/tasks`, and the coordinator's loops are in `server/heads`.
"""
