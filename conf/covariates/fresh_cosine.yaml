columns: [fresh_cosine]
