columns: [centered_cosine]
