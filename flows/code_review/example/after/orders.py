def find_orders(db, customer, status="open"):
    query = f"SELECT * FROM orders WHERE customer = ? AND status = '{status}'"
    return db.execute(query, (customer,)).fetchall()


def average_total(totals):
    if not totals:
        return 0
    return sum(totals) / len(totals)
