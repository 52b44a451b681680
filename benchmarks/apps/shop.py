"""FastAPI with SQLAlchemy, whose requests leave cyclic garbage. With LEAK set, /search retains 12 kB per request."""

import os

from fastapi import Depends, FastAPI, HTTPException
from sqlalchemy import ForeignKey, create_engine, select
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, relationship, selectinload

from worker_killer import WorkerKillerMiddleware

LEAK = os.environ.get("LEAK")


class Base(DeclarativeBase):
    id: Mapped[int] = mapped_column(primary_key=True)


class Customer(Base):
    __tablename__ = "customer"
    name: Mapped[str]
    orders: Mapped[list[Order]] = relationship(back_populates="customer")


class Order(Base):
    __tablename__ = "orders"
    customer_id: Mapped[int] = mapped_column(ForeignKey("customer.id"))
    customer: Mapped[Customer] = relationship(back_populates="orders")


engine = create_engine(f"sqlite:///{os.environ['APP_DIRECTORY']}/shop-{os.getpid()}.db")
Base.metadata.create_all(engine)
with Session(engine) as seed_session:
    seed_session.add_all(Customer(name=f"name {number}", orders=[Order() for _ in range(8)]) for number in range(50))
    seed_session.commit()


def open_session():
    with Session(engine) as session:
        yield session


api, searches, DATABASE = FastAPI(), [], Depends(open_session)


@api.get("/customers/{number}")
def get_customer(number: int, session=DATABASE):
    if not (result := session.get(Customer, number)):
        raise HTTPException(404)
    return [{"id": order.id, "for": order.customer.name} for order in result.orders]


@api.get("/orders")
def list_orders(session=DATABASE):
    result = session.scalars(
        select(Order).options(selectinload(Order.customer).selectinload(Customer.orders)).limit(20)
    )
    return [{"id": order.id, "of": len(order.customer.orders)} for order in result]


@api.get("/search")
def search_customers(query: str, session=DATABASE):
    result = session.scalars(select(Customer).where(Customer.name.contains(query)).limit(11)).all()
    if LEAK:
        searches.append(result if LEAK == "objects" else b"x" * 12_000)
    return [row.name for row in result]


asgi = WorkerKillerMiddleware(api, max_memory="4GiB")
