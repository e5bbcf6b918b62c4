columns: [cosine]
